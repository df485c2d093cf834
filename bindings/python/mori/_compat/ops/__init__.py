"""Implements `mori.ops`, the dispatch and combine of AMD's MORI, on a `mori.MoE`."""
