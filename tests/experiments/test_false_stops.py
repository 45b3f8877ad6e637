from experiments.sites import false_stops


def test_sound_federations_go_on_and_faults_are_found():
    shares = false_stops.main(["--federations", "4"])
    assert shares.pop("false stops") == 0 and sum(shares.values()) >= 3
