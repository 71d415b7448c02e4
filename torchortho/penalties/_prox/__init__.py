"""The searches behind the proxes that have no closed form."""
