name: mlflow # the other keys go to Lightning's MLFlowLogger
experiment_name: samestep
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///mlflow.db}
