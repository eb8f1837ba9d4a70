import os
import sys

import pytest
import torch
from accelerate.commands.launch import launch_command_parser

from langcbm.training.trainer import relaunch_distributed


@pytest.fixture
def commands(monkeypatch):
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.append(command))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(sys, "orig_argv", ["python3", "pipelines/train_sft.py"])
    return started


def test_relaunch_distributed_uses_accelerate_with_several_gpus(commands):
    relaunch_distributed()
    launch = launch_command_parser().parse_args(commands[0][3:])
    assert (launch.multi_gpu, launch.num_processes, launch.module) == (True, 4, None)
    assert [launch.training_script, *launch.training_script_args] == sys.orig_argv[1:]


def test_relaunch_distributed_does_nothing_in_launched_process(commands, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    relaunch_distributed()
    assert commands == []
