"""A scripted policy for the guessing game. A class is built anew for each episode, so no state is shared."""

import re

import rollmill


class BinarySearch:
    inline = True  # it never blocks

    def act(self, observation: rollmill.Observation) -> str:
        numbers = [int(number) for number in re.findall(r"-?\d+", observation.text)]
        if "between" in observation.text:
            self.low, self.high = numbers
        elif "higher" in observation.text:
            self.low = numbers[0] + 1
        else:
            self.high = numbers[0] - 1
        return str((self.low + self.high) // 2)
