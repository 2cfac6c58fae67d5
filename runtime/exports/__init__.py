"""A stored run in the formats that trainers load. `export` joins a `selection`, a format and its `files`."""
