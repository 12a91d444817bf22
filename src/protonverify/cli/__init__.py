"""The protonverify command."""
