# prefect work-pool create quickmri --type process
# QUICKMRI_CONFIG=s3://bucket/nightly.yaml prefect --no-prompt deploy --prefect-file deploy.yaml --all
#
# Workers need quickmri installed. They start from the root folder, away from files that could shadow its packages.
name: quickmri

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /

definitions:
  pool: &pool
    name: quickmri

deployments:
  - name: nightly
    description: Runs a configuration file each night; only new and changed subjects are processed.
    entrypoint: flows.prefect_flows.run
    parameters:
      config: "{{ $QUICKMRI_CONFIG }}"
      options: {settle_minutes: 10}
    schedules:
      - cron: "0 2 * * *"
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool: *pool
  - name: preprocess
    entrypoint: flows.prefect_flows.preprocess
    work_pool: *pool
  - name: simulate
    entrypoint: flows.prefect_flows.simulate
    work_pool: *pool
  - name: train-recon
    entrypoint: flows.prefect_flows.train_recon
    work_pool: *pool
  - name: train-mapping
    entrypoint: flows.prefect_flows.train_mapping
    work_pool: *pool
  - name: infer
    entrypoint: flows.prefect_flows.infer
    work_pool: *pool
  - name: regions
    entrypoint: flows.prefect_flows.regions
    work_pool: *pool
  - name: evaluate
    entrypoint: flows.prefect_flows.evaluate
    work_pool: *pool
