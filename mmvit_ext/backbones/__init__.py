"""The base class, and one subpackage for each family."""
