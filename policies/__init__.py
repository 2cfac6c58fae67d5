"""The policy contract, the scripted and random policies, and (in `llm`) everything that talks to a model."""
