"""Watches a whole training run, to learn which of its steps to dump."""

from probe.monitor.monitors import Monitor, MonitorFactory
from probe.monitor.rules import Rule, register_rule
from probe.monitor.table import Reading
from probe.monitor.trainer import TrainerMonitorV2

__all__ = ["Monitor", "MonitorFactory", "Reading", "Rule", "TrainerMonitorV2", "register_rule"]
