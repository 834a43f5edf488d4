# The three trains of qinqinyang/SAGE-MOLED, for T2 and T2*. Timings are fitted; gaps are good to about 1 ms.
fov_mm: 220
slice_mm: 4
matrix: [128, 128]
pulses:
  - {time_ms: 0, flip_deg: 30, echo: [17, 47]}
  - {time_ms: 8.62, flip_deg: 30, echo: [-5, 16]}
  - {time_ms: 17.24, flip_deg: 30, echo: [6, -16]}
  - {time_ms: 25.86, flip_deg: 30, echo: [-16, -48]}
refocusing:
  - {time_ms: 72.96}
trains:
  - {centre_ms: 49.2, line_ms: 0.30}
  - {centre_ms: 96.5, line_ms: 0.30}
  - {centre_ms: 135.1, line_ms: 0.30, reversed_blips: true}
