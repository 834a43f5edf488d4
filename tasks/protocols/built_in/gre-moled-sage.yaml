# The first train of qinqinyang/SAGE-MOLED, for T2*. Timings are fitted; gaps are good to about 1 ms.
fov_mm: 220
slice_mm: 4
matrix: [128, 128]
pulses:
  - {time_ms: 0, flip_deg: 30, echo: [17, 47]}
  - {time_ms: 9.2, flip_deg: 30, echo: [-5, 16]}
  - {time_ms: 17.5, flip_deg: 30, echo: [6, -16]}
  - {time_ms: 26.3, flip_deg: 30, echo: [-16, -48]}
trains:
  - {centre_ms: 49.9, line_ms: 0.30}
