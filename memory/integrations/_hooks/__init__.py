"""Hooks for coding agents: installing them, answering their events, and the worker behind them."""
