package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/kubernetes"
)

// clustersVariable is for every command what --kubernetes is for some, with semicolons between clusters.
const clustersVariable = "SANDBOX_KUBERNETES"

// clusterFlags choose between this machine's engines and clusters.
type clusterFlags struct{ clusters []string }

func (f *clusterFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.clusters, "kubernetes", nil,
		"use a cluster, not this machine: `agentImage=REF[,KEY=VALUE...]`, with the keys of the file")
}

// providers returns the clusters of the flags, or else of clustersVariable, or else of a file. With none, it returns
// this machine's engines.
func (f *clusterFlags) providers(inFile []specfile.Cluster) (providers []sandbox.Provider, _ error) {
	source, written := "--kubernetes", f.clusters
	if len(written) == 0 {
		source = clustersVariable
		written = strings.FieldsFunc(os.Getenv(clustersVariable), func(r rune) bool { return r == ';' })
	}
	clusters := inFile
	if len(written) > 0 {
		clusters = nil
	}
	for _, text := range written {
		cluster, err := specfile.ParseCluster(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", source, err)
		}
		clusters = append(clusters, cluster)
	}
	if len(clusters) == 0 {
		return auto.Providers(), nil
	}
	for _, cluster := range clusters {
		providers = append(providers, kubernetes.New(cluster.Convert()))
	}
	return providers, nil
}

// isolationOf returns the boundary of the named provider, or zero if there is no such provider.
func isolationOf(providers []sandbox.Provider, name string) sandbox.Isolation {
	for _, p := range providers {
		if p.Name() == name {
			return p.Isolation()
		}
	}
	return 0
}
