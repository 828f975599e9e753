"""Boards: other machines that run a target's child, reached over ssh.

    transport -- link -- ssh ======== agent -- child
                                      store, family

`agent`, `store`, `family` and `frames` run on the board. They are sent to it as text, and import only the standard
library and each other.
"""
