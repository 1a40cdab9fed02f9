package kubernetes

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sandbox/sandbox/provider"
)

// These need no cluster. The tests that do are run by `make test-kubernetes`.

func TestBadOptionsAreRefusedBeforeAnyRequest(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent")
	for want, opts := range map[string]Options{
		"AgentImage is not set": {},
		"name a runtime class":  {AgentImage: "agent", Isolation: provider.MicroVM},
		"cannot be wasm":        {AgentImage: "agent", Isolation: provider.Wasm, RuntimeClass: "spin"},
		"Options.Canary":        {AgentImage: "agent", Canary: "name.test:80"},
		"at least 1":            {AgentImage: "agent", Overcommit: 0.5},
		"the node selector asks for": {
			AgentImage: "agent", NodeSelector: map[string]string{corev1.LabelArchStable: "s390x"},
		},
		"read the cluster's credentia": {AgentImage: "agent"},
	} {
		opts.Kubeconfig = absent
		_, err := New(opts).Probe(t.Context(), provider.Dirs{})
		assert.ErrorContains(t, err, want)
	}
}

func TestAPodThatAWebhookChangedIsRefused(t *testing.T) {
	wanted := Options{RuntimeClass: "gvisor", Overcommit: 1}.newPod(provider.Config{ID: "x"}, "image")
	require.NoError(t, checkUnaltered(wanted, wanted.DeepCopy()))
	for name, change := range map[string]func(*corev1.PodSpec){
		"sidecar":    func(s *corev1.PodSpec) { s.Containers = append(s.Containers, corev1.Container{Name: "mesh"}) },
		"init":       func(s *corev1.PodSpec) { s.InitContainers = nil },
		"token":      func(s *corev1.PodSpec) { s.Volumes = append(s.Volumes, corev1.Volume{Name: "token"}) },
		"runtime":    func(s *corev1.PodSpec) { s.RuntimeClassName = nil },
		"network":    func(s *corev1.PodSpec) { s.HostNetwork = true },
		"privileged": func(s *corev1.PodSpec) { s.Containers[1].SecurityContext.Privileged = new(true) },
		"capability": func(s *corev1.PodSpec) { s.Containers[1].SecurityContext.Capabilities.Drop = nil },
	} {
		created := wanted.DeepCopy()
		change(&created.Spec)
		assert.ErrorIs(t, checkUnaltered(wanted, created), errors.ErrUnsupported, name)
	}
}

func TestOnlyAPodWithoutAnOwnerIsSwept(t *testing.T) {
	ended := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{}}
	for _, c := range []struct {
		name        string
		age         time.Duration
		link, guest corev1.ContainerState
		want        bool
	}{
		{name: "starting", age: 10 * time.Minute},
		{name: "never started", age: time.Hour, want: true},
		{"running", 100 * time.Hour, running, running, false},
		{"just ended", time.Second, ended, ended, false},
		{"an agent that outstays its link", time.Hour, ended, running, true},
	} {
		p := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(time.Now().Add(-c.age))}}
		p.Status.ContainerStatuses = []corev1.ContainerStatus{
			{Name: linkContainer, State: c.link}, {Name: guestContainer, State: c.guest},
		}
		assert.Equal(t, c.want, isAbandoned(p, 5*time.Minute), c.name)
	}
}

func TestAPodThatLostALabelIsRefused(t *testing.T) {
	created := podWith(running)
	delete(created.Labels, "sandbox-format")
	assert.ErrorContains(t, checkUnaltered(podWith(running), created), "its labels")
}

func TestAutoscalersAreToldWhetherToEvict(t *testing.T) {
	policy, err := os.ReadFile("../deploy/admission.yaml")
	require.NoError(t, err)
	for evictable, want := range map[bool]string{
		false: "karpenter.sh/do-not-disrupt", true: "cluster-autoscaler.kubernetes.io/safe-to-evict",
	} {
		assert.Equal(t, map[string]string{want: "true"},
			Options{Evictable: evictable, Overcommit: 1}.newPod(provider.Config{}, "image").Annotations)
		assert.Contains(t, string(policy), "'"+want+"'")
	}
}

func TestProvidersCanBeToldApart(t *testing.T) {
	for want, opts := range map[string]Options{
		"kubernetes": {}, "kubernetes-kata": {RuntimeClass: "kata"}, "east": {Name: "east"},
		"west": {Name: "west", RuntimeClass: "kata"},
	} {
		assert.Equal(t, want, New(opts).Name())
	}
}

func TestAPodHasAUserNamespaceWhereEveryNodeDoes(t *testing.T) {
	node := func(kernel, handler string, has bool) (n corev1.Node) {
		n.Status.NodeInfo.KernelVersion = kernel
		n.Status.RuntimeHandlers = []corev1.NodeRuntimeHandler{
			{Name: handler, Features: &corev1.NodeRuntimeHandlerFeatures{UserNamespaces: &has}},
		}
		return n
	}
	list := func(nodes ...corev1.Node) http.HandlerFunc {
		return answer(http.StatusOK, corev1.NodeList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "NodeList"}, Items: nodes})
	}
	able := node("6.12.1-gke", "", true)
	for name, c := range map[string]struct {
		opts  Options
		nodes http.HandlerFunc
		want  bool
	}{
		"all":             {nodes: list(able, able), want: true},
		"one lacks them":  {nodes: list(able, node("6.12.1", "", false))},
		"an old kernel":   {nodes: list(node("6.1.0-59", "", true))},
		"another runtime": {nodes: list(node("6.12.1", "crun", true))},
		"no nodes":        {nodes: list()},
		"no permission":   {nodes: forbidden},
		"asked for":       {Options{UserNamespaces: new(true)}, forbidden, true},
		"declined":        {Options{UserNamespaces: new(false)}, list(able), false},
		"gVisor":          {Options{RuntimeClass: "gvisor", Isolation: provider.UserKernel}, list(able), false},
	} {
		f := newFake(t, c.opts, script{"GET /api/v1/nodes": {c.nodes}})
		require.NoError(t, f.findUserNamespaces(t.Context(), f.api), name)
		p := f.podOptions().newPod(provider.Config{}, "image")
		assert.Equal(t, c.want, p.Spec.HostUsers != nil, name)
		assert.Equal(t, c.want, slices.Contains(p.Spec.Containers[0].SecurityContext.Capabilities.Add, "NET_RAW"), name)
		assert.Equal(t, name == "gVisor", p.Spec.SecurityContext.Sysctls == nil, "GKE refuses them there")

		stripped := p.DeepCopy()
		stripped.Spec.HostUsers = nil
		assert.Equal(t, c.want, checkUnaltered(p, stripped) != nil, name)
	}
}
