"""Feature providers. Every file here is imported, so a new provider needs no other change."""
