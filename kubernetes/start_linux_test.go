package kubernetes

import (
	"errors"
	"io/fs"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
)

func TestAPullIsTriedAgainIfThatCanHelp(t *testing.T) {
	failures := func(n int, message string) []*corev1.Pod {
		failed := waiting("ErrImagePull", message)
		return slices.Repeat([]*corev1.Pod{failed, failed, waiting("ImagePullBackOff", "Back-off pulling image")}, n)
	}
	for name, c := range map[string]struct {
		states []*corev1.Pod
		says   string
	}{
		"pullThrottled": {states: failures(2*maxFailedPulls, "pull QPS exceeded")},
		"a few faults":  {states: failures(maxFailedPulls-1, "503 Service Unavailable")},
		"many faults":   {failures(maxFailedPulls, "503 Service Unavailable"), "503"},
		"absent":        {failures(1, "registry.test/image: not found"), "not found"},
		"denied":        {failures(1, "401 Unauthorized"), "401"},
		"seen late": {
			[]*corev1.Pod{waiting("ImagePullBackOff", "Back-off pulling image: ErrImagePull: manifest unknown")},
			"unknown",
		},
		"a bad name": {[]*corev1.Pod{waiting("InvalidImageName", "must be lowercase")}, "lowercase"},
	} {
		err := newFake(t, Options{},
			script{createPod: {pending}, listPods: {events("MODIFIED", append(c.states, podWith(running))...)}}).start(t)
		if c.says == "" {
			assert.NoError(t, err, name)
		} else if assert.ErrorIs(t, err, ErrPullFailed, name) {
			assert.ErrorContains(t, err, c.says, name)
		}
	}
}

func TestACreateOutlastsARaceForTheQuota(t *testing.T) {
	t.Parallel()
	conflict := refuse(http.StatusConflict, metav1.StatusReasonConflict)
	assert.NoError(t, newFake(t, Options{}, script{createPod: {conflict, conflict, started}}).start(t))

	f := newFake(t, Options{}, script{createPod: {conflict}})
	assert.True(t, apierrors.IsConflict(f.start(t)))
	assert.Len(t, f.requests(createPod), maxCreates)
	assert.NoFileExists(t, recordPath(f.dirs))
}

func TestARepeatedCreateLeavesNoPodBehind(t *testing.T) {
	storedButFailed := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Retry-After", "0")
		refuse(http.StatusInternalServerError, metav1.StatusReasonServerTimeout)(w, r)
	}
	f := newFake(t, Options{}, script{
		createPod: {storedButFailed, refuse(http.StatusConflict, metav1.StatusReasonAlreadyExists)},
		getPod:    {started},
	})
	assert.NoError(t, f.start(t))

	// The Pod that was stored may have used up the quota.
	f = newFake(t, Options{}, script{createPod: {storedButFailed, forbidden}, deletePod: {started}})
	assert.ErrorIs(t, f.start(t), fs.ErrPermission)
	assert.Len(t, f.requests(deletePod), 1)
}

func TestAWatchIsMadeAgain(t *testing.T) {
	t.Parallel()
	expired := events("ERROR", status(http.StatusGone, metav1.StatusReasonExpired))
	t.Run("without an expired version", func(t *testing.T) {
		t.Parallel()
		f := newFake(t, Options{},
			script{createPod: {pending}, getPod: {pending}, listPods: {expired, events("ADDED", podWith(running))}})
		require.NoError(t, f.start(t))
		watches := f.requests(listPods)
		assert.Equal(t, "7", watches[0].FormValue("resourceVersion"))
		assert.Empty(t, watches[1].FormValue("resourceVersion"))
	})
	t.Run("and a deletion meanwhile is noticed", func(t *testing.T) {
		t.Parallel()
		assert.ErrorIs(t, newFake(t, Options{}, script{createPod: {pending}, listPods: {expired}}).start(t), errDeleted)
	})
	t.Run("while a new server forbids it", func(t *testing.T) {
		t.Parallel()
		f := newFake(t, Options{},
			script{createPod: {pending}, getPod: {forbidden}, listPods: {expired, forbidden, events("ADDED", podWith(running))}})
		assert.NoError(t, f.start(t))
	})
	t.Run("unless it was never allowed", func(t *testing.T) {
		assert.ErrorIs(t, newFake(t, Options{}, script{createPod: {pending}, listPods: {forbidden}}).start(t),
			fs.ErrPermission)
	})
}

func TestAnAgentOfAnotherReleaseIsNamed(t *testing.T) {
	_, refusal := podconfig.ParseSettings(`{"version":2}`)
	p := waiting("PodInitializing", "")
	p.Status.InitContainerStatuses = []corev1.ContainerStatus{{
		Name:  prepareContainer,
		State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1, Message: refusal.Error()}},
	}}
	err := newFake(t, Options{}, script{createPod: {pending}, listPods: {events("MODIFIED", p)}}).start(t)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "version 2, and the agent reads 1; upgrade")
}

func TestPoliciesAreMatchedWithTheLabelsThatAPodGets(t *testing.T) {
	probe := func(team string) error {
		admitted := podWith(running)
		admitted.Labels["team"] = team
		listType := metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "NetworkPolicyList"}
		policies := networkingv1.NetworkPolicyList{TypeMeta: listType, Items: []networkingv1.NetworkPolicy{
			{Spec: networkingv1.NetworkPolicySpec{
				PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress},
			}},
			{ObjectMeta: metav1.ObjectMeta{Name: "open"}, Spec: networkingv1.NetworkPolicySpec{
				PodSelector: metav1.LabelSelector{MatchLabels: map[string]string{"team": "web"}},
				Egress:      []networkingv1.NetworkPolicyEgressRule{{}},
			}},
		}}
		f := newFake(t, Options{}, script{
			"GET /version": {answer(http.StatusOK, struct{}{})}, createPod: {answer(http.StatusCreated, admitted)},
			"POST /apis/authorization.k8s.io/v1/selfsubjectaccessreviews": {
				answer(http.StatusCreated, map[string]any{"status": map[string]bool{"allowed": true}}),
			},
			"GET /apis/networking.k8s.io/v1/namespaces/sandboxes/networkpolicies": {answer(http.StatusOK, policies)},
		})
		_, err := f.Probe(t.Context(), f.dirs)
		return err
	}
	assert.NoError(t, probe("other"))
	assert.ErrorContains(t, probe("web"), `"open" gives sandboxes a network`)
}
