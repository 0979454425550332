"""Renderers. They read plain records only and import no torch."""
