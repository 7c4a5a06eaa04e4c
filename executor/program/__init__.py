"""Lowered steps made ready to run: their order, their memory and the tables that replay them."""
