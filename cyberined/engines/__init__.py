"""The engines, which run agents. To add one, write its module and list it in `registry`."""
