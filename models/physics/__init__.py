"""The MOLED signal model. Arrays are [readout, phase], centred at N // 2."""
