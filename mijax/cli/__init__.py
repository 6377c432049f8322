"""The mijax command."""
