"""All that watches the picker: metrics, the admin port and data capture."""
