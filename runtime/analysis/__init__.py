"""Questions about a stored run: its figures, a comparison, an audit, and the index behind the viewer."""
