# Gradient-echo MOLED for T2*. Timings: the first train of NuoweiGe/VoluSimu-MOLED.
fov_mm: 220
slice_mm: 4
matrix: [128, 128]
pulses:
  - {time_ms: 0, flip_deg: 30, echo: [17, 47], shift_ms: 2.5}
  - {time_ms: 9.13, flip_deg: 30, echo: [-5, 16], shift_ms: 10.7}
  - {time_ms: 14.89, flip_deg: 30, echo: [6, -16], shift_ms: 16.38}
  - {time_ms: 20.62, flip_deg: 30, echo: [-16, -48], shift_ms: 21.92}
trains:
  - {centre_ms: 53.31, line_ms: 0.465}
