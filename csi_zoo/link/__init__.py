"""The feedback link between a UE and a gNB, and precoding from its reports."""
