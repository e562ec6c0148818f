"""Watches a whole training run, to learn which of its steps to dump."""

from probe.monitor.monitors import Monitor, MonitorFactory
from probe.monitor.rules import Rule, register_rule
from probe.monitor.table import Reading
from probe.monitor.trainer import TrainerMonitorV2
from probe.monitor.trainer_mon import TrainerMon

__all__ = ["Monitor", "MonitorFactory", "Reading", "Rule", "TrainerMon", "TrainerMonitorV2", "register_rule"]
