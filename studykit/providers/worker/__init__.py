"""The program that runs inside a provider's process.

It may run in another Python environment, so it imports nothing of the kit, and needs only numpy and the
runtime under test. It is started as a script, and its modules import one another by their bare names.
"""
