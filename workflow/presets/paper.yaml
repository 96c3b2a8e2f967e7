# Each paper's protocol, for a GPU. FVD's tables use protocols/fvd.yaml instead.
protocol: htcl
