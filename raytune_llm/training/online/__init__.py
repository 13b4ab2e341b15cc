"""The feeds of the stages that sample their own answers."""
