"""The `meshfeed` command."""
