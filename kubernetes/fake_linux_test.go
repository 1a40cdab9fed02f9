package kubernetes

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/provider"
)

const (
	podsPath  = "/api/v1/namespaces/sandboxes/pods"
	createPod = "POST " + podsPath
	listPods  = "GET " + podsPath // or watch them
	getPod    = "GET " + podsPath + "/{name}"
	deletePod = "DELETE " + podsPath + "/{name}"
	execInPod = "GET " + podsPath + "/{name}/exec"
)

// A script has the answers to each kind of request, of which the last is repeated. Any other kind is not found.
type script map[string][]http.HandlerFunc

// A fake is an API server, and a provider that knows of no other.
type fake struct {
	*engine
	api  *cluster
	dirs provider.Dirs

	mu   sync.Mutex
	seen map[string][]*http.Request
}

func newFake(t *testing.T, opts Options, answers script) *fake {
	f, mux := &fake{dirs: provider.Dirs{Work: t.TempDir()}, seen: map[string][]*http.Request{}}, http.NewServeMux()
	for kind, handlers := range answers {
		mux.HandleFunc(kind, func(w http.ResponseWriter, r *http.Request) {
			f.mu.Lock()
			handler := handlers[min(len(f.seen[kind]), len(handlers)-1)]
			f.seen[kind] = append(f.seen[kind], r)
			f.mu.Unlock()
			handler(w, r)
		})
	}
	mux.Handle("/", notFound)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)

	opts.AgentImage, opts.Kubeconfig = "agent", filepath.Join(t.TempDir(), "kubeconfig")
	require.NoError(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"fake": {Server: server.URL}},
		Contexts: map[string]*clientcmdapi.Context{"fake": {Cluster: "fake"}}, CurrentContext: "fake",
	}, opts.Kubeconfig))
	f.engine = New(opts).(*engine)
	f.lastSweep = time.Now()
	var err error
	f.api, err = f.cluster()
	require.NoError(t, err)
	require.Equal(t, server.URL, f.api.config.Host)
	return f
}

func (f *fake) requests(kind string) []*http.Request {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.seen[kind]
}

func (f *fake) start(t *testing.T) error {
	cfg := provider.Config{ID: "x", Limits: provider.Limits{Memory: 64 << 20}, Dirs: f.dirs, KeepMark: filepath.Join(f.dirs.Work, "keep")}
	_, err := f.startPod(t.Context(), f.api, f.opts.newPod(cfg, "image"), cfg)
	return err
}

// podWith returns a Pod whose link runs, and whose guest is in the given state.
func podWith(guest corev1.ContainerState) *corev1.Pod {
	p := Options{Overcommit: 1}.newPod(provider.Config{ID: "x", Limits: provider.Limits{Memory: 64 << 20}}, "image")
	p.APIVersion, p.Kind, p.ResourceVersion = "v1", "Pod", "7"
	p.Status.ContainerStatuses = []corev1.ContainerStatus{
		{Name: linkContainer, State: running}, {Name: guestContainer, State: guest},
	}
	return p
}

var running = corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}

func waiting(reason, message string) *corev1.Pod {
	return podWith(corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: message}})
}

func answer(code int, body any) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(code)
		_ = json.NewEncoder(w).Encode(body)
	}
}

func status(code int, reason metav1.StatusReason) metav1.Status {
	return metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
		Status:   metav1.StatusFailure, Code: int32(code), Reason: reason, Message: string(reason),
	}
}

func refuse(code int, reason metav1.StatusReason) http.HandlerFunc {
	return answer(code, status(code, reason))
}

var (
	pending   = answer(http.StatusOK, waiting("ContainerCreating", ""))
	started   = answer(http.StatusOK, podWith(running))
	notFound  = refuse(http.StatusNotFound, metav1.StatusReasonNotFound)
	forbidden = refuse(http.StatusForbidden, metav1.StatusReasonForbidden)
)

// events answers a watch, and then ends it.
func events[T any](kind string, objects ...T) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		for _, object := range objects {
			_ = json.NewEncoder(w).Encode(map[string]any{"type": kind, "object": object})
		}
	}
}

// An exec is a WebSocket, each of whose messages starts with the number of its stream.
type exec struct {
	io.ReadWriteCloser
	stdin io.Reader
}

func (e exec) Read(p []byte) (int, error) { return e.stdin.Read(p) }

func (e exec) Write(p []byte) (int, error) {
	n, err := e.ReadWriteCloser.Write(append([]byte{1}, p...))
	return max(0, n-1), err
}

// connectTo answers an exec with a Pod's link. It sends each connection on conns, if there is room.
func connectTo(t *testing.T, link *tether.Stream, conns chan<- io.Closer) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "command=%2Fsandbox-agent&command=pod&command=connect&container=link&stdin=true&stdout=true",
			r.URL.RawQuery,
			"this is how the Pods of all releases are reached")
		socket, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"v5.channel.k8s.io"}})
		if !assert.NoError(t, err) {
			return
		}
		conn := websocket.NetConn(t.Context(), socket, websocket.MessageBinary)
		stdin, input := io.Pipe()
		defer stdin.Close()
		go func() {
			defer input.Close()
			for _, message, err := socket.Read(t.Context()); err == nil; _, message, err = socket.Read(t.Context()) {
				if len(message) > 1 && message[0] == 0 {
					_, _ = input.Write(message[1:])
				}
			}
		}()
		select {
		case conns <- stdin:
		default:
		}
		_ = link.Answer(exec{conn, stdin})
	}
}
