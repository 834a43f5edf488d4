"""The stage runner and one subpackage per stage."""
