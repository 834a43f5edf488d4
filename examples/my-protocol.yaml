name: my-moled
fov_mm: 220
slice_mm: 4
matrix: [128, 128]
pulses:
  - {time_ms: 0, flip_deg: 30, echo: [17, 47]}
  - {time_ms: 14.5, flip_deg: 30, echo: [-5, 16]}
  - {time_ms: 29.5, flip_deg: 30, echo: [6, -16]}
  - {time_ms: 44.5, flip_deg: 30, echo: [-16, -48]}
refocusing:
  - {time_ms: 55.5}
trains:
  - {centre_ms: 89, line_ms: 0.465}
