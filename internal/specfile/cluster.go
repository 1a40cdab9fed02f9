package specfile

import (
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/kubernetes"
)

// A Cluster is a [kubernetes.Options] as it is written in a file. It has no kubeconfig, since one can name a program
// to run; that comes from KUBECONFIG alone.
type Cluster struct {
	AgentImage       string            `yaml:"agentImage"`
	Name             string            `yaml:"name"`
	RuntimeClass     string            `yaml:"runtimeClass"`
	Isolation        Isolation         `yaml:"isolation"`
	Context          string            `yaml:"context"`
	Namespace        string            `yaml:"namespace"`
	NodeSelector     map[string]string `yaml:"nodeSelector"`
	Tolerations      []Toleration      `yaml:"tolerations"`
	ImagePullSecrets []string          `yaml:"imagePullSecrets"`
	GPUResource      string            `yaml:"gpuResource"`
	Overcommit       Amount            `yaml:"overcommit"`
	Storage          Size              `yaml:"storage"`
	Repository       string            `yaml:"repository"`
	UserNamespaces   *bool             `yaml:"userNamespaces"`
	Evictable        bool              `yaml:"evictable"`
	ScheduleTimeout  Duration          `yaml:"scheduleTimeout"`
	Patience         Duration          `yaml:"patience"`
	Canary           string            `yaml:"canary"`
}

// A Toleration is written as in a Pod.
type Toleration struct {
	Key      string `yaml:"key"`
	Operator string `yaml:"operator"`
	Value    string `yaml:"value"`
	Effect   string `yaml:"effect"`
}

// ParseCluster reads a Cluster that is written as KEY=VALUE, with commas between its single values.
func ParseCluster(text string) (c Cluster, _ error) {
	mapping := &yaml.Node{Kind: yaml.MappingNode}
	for entry := range strings.SplitSeq(text, ",") {
		key, value, ok := strings.Cut(entry, "=")
		if !ok {
			return c, fmt.Errorf("%.80q is not KEY=VALUE, such as agentImage=REF", entry)
		}
		for _, part := range []string{key, value} {
			mapping.Content = append(mapping.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: strings.TrimSpace(part)})
		}
	}
	data, err := yaml.Marshal(mapping)
	if err != nil {
		return c, err
	}
	if err := unmarshal(data, &c); err != nil {
		return c, errors.New(strings.ReplaceAll(err.Error(), "line ", "entry "))
	}
	return c, nil
}

// Convert returns the library's form of the cluster.
func (c Cluster) Convert() kubernetes.Options {
	opts := kubernetes.Options{
		AgentImage: c.AgentImage, Name: c.Name, RuntimeClass: c.RuntimeClass, Isolation: sandbox.Isolation(c.Isolation),
		Context: c.Context, Namespace: c.Namespace, NodeSelector: c.NodeSelector, ImagePullSecrets: c.ImagePullSecrets,
		GPUResource: c.GPUResource, Overcommit: float64(c.Overcommit), Storage: int64(c.Storage),
		Repository: c.Repository, UserNamespaces: c.UserNamespaces, Evictable: c.Evictable,
		ScheduleTimeout: time.Duration(c.ScheduleTimeout), Patience: time.Duration(c.Patience), Canary: c.Canary,
	}
	for _, t := range c.Tolerations {
		opts.Tolerations = append(opts.Tolerations, corev1.Toleration{
			Key: t.Key, Operator: corev1.TolerationOperator(t.Operator), Value: t.Value,
			Effect: corev1.TaintEffect(t.Effect),
		})
	}
	return opts
}
