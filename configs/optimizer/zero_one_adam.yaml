name: ZeroOneAdam
var_freeze_step: null  # The last step that may update the variance; by default a fifth of them.
var_update_scaler: 16
local_step_scaler: null  # The steps until the interval doubles; by default a fifth of them.
local_step_clipper: 8
