"""`warmline replay`: a trace through the real pipeline, on a virtual clock."""
