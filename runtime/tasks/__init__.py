"""A run's tasks. `rows` holds them, `formats` and `tables` read users' files, and `fields` checks each row."""
