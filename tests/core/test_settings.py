from fedjax_sim.core.settings import INCIDENTAL
from fedjax_sim.runs.settings.config import all_settings, declared
from fedjax_sim.runs.settings.processes import Hosts


def test_the_incidental_settings_exist_and_include_all_of_the_hosts():
    assert {one.name for one in declared(Hosts)} < INCIDENTAL < {one.name for one in all_settings()}
