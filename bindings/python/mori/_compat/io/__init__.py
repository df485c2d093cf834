"""Implements `mori.io`, the transfer engine of AMD's MORI, on a `mori.Agent`."""
