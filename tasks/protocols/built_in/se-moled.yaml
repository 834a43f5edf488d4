# Spin-echo MOLED for T2. Timings: the first train of NuoweiGe/VoluSimu-MOLED.
fov_mm: 220
slice_mm: 4
matrix: [128, 128]
pulses:
  - {time_ms: 0, flip_deg: 30, echo: [17, 47], shift_ms: 7.27}
  - {time_ms: 14.54, flip_deg: 30, echo: [-5, 16], shift_ms: 22.0}
  - {time_ms: 29.47, flip_deg: 30, echo: [6, -16], shift_ms: 36.97}
  - {time_ms: 44.47, flip_deg: 30, echo: [-16, -48], shift_ms: 49.97}
refocusing:
  - {time_ms: 55.47}
trains:
  - {centre_ms: 88.95, line_ms: 0.465}
