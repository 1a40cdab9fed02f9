package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// statusTimeout is how long a kubelet may take to report why a Pod ended.
	statusTimeout      = 30 * time.Second
	statusPollInterval = 200 * time.Millisecond
	// endTimeout is how long a Pod may take to confirm that its agent has exited.
	endTimeout = 5 * time.Second
	// The delay before a link connects again is minReconnectDelay, plus a random part of up to maxReconnectJitter.
	minReconnectDelay  = 50 * time.Millisecond
	maxReconnectJitter = 5 * time.Second
)

// A link is the host's stream to a Pod's agent. It runs over one exec after another.
type link struct {
	*tether.Stream
	cluster *cluster
	pod     string

	// disconnect ends the current exec and stops reconnecting. done is closed when that has happened.
	disconnect context.CancelFunc
	done       chan struct{}
	err        error // set before done is closed, if the link failed by itself
}

// openLink connects to a Pod in the background. The link fails if the Pod is silent for longer than timeout.
func (c *cluster) openLink(name string, timeout time.Duration) *link {
	ctx, disconnect := context.WithCancel(context.Background())
	l := &link{Stream: tether.New(), cluster: c, pod: name, disconnect: disconnect, done: make(chan struct{})}
	go func() {
		defer close(l.done)
		l.err = l.stayConnected(ctx, timeout)
		if l.err != nil {
			l.Close()
		}
	}()
	return l
}

// stayConnected starts a new exec whenever one ends. It returns nil if either side ended the stream on purpose.
func (l *link) stayConnected(ctx context.Context, timeout time.Duration) error {
	for {
		err := l.connectOnce(ctx)
		if ctx.Err() != nil || l.HasEnded() {
			return nil //nolint:nilerr // the stream was ended on purpose
		}
		if errors.Is(err, tether.ErrProtocol) {
			return fmt.Errorf("%w (the Pod's link); build the agent's image from this version of the module", err)
		}
		if cause := l.whyPodEnded(ctx); cause != nil {
			return cause
		}
		// Once the link has worked, a refusal may come from a restarted API server that has yet to read its roles.
		if apierrors.IsForbidden(err) && !l.HasConnected() {
			return err
		}
		silence := l.Silence()
		if silence > timeout {
			return fmt.Errorf("the Pod could not be reached for %v: %w", timeout, err)
		}
		// Without jitter, all of a host's links would come back at once after an outage.
		jitter := rand.N(min(silence/4, maxReconnectJitter) + 1)
		if !wake.Sleep(ctx, minReconnectDelay+jitter) {
			return nil
		}
	}
}

// connectOnce carries the stream over one exec, and returns why that ended.
func (l *link) connectOnce(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	streamEnd, execEnd := net.Pipe()
	stop := context.AfterFunc(ctx, func() { streamEnd.Close() })
	defer stop()
	execResult := make(chan error, 1)
	go func() {
		execResult <- l.cluster.exec(ctx, l.pod, podconfig.ConnectCommand(), execEnd)
		execEnd.Close()
	}()
	err := l.Dial(streamEnd)
	cancel()
	select {
	case execErr := <-execResult:
		if execErr != nil && !errors.Is(execErr, context.Canceled) && !errors.Is(err, tether.ErrProtocol) {
			return execErr
		}
	default: // there is no waiting for the exec, since client-go cannot cancel every step of its handshake
	}
	return err
}

// whyPodEnded asks the cluster why the Pod ended. It returns nil unless the Pod is known to have ended.
func (l *link) whyPodEnded(ctx context.Context) error {
	p, err := l.cluster.get(ctx, l.pod)
	if apierrors.IsNotFound(err) {
		return errDeleted
	}
	if err != nil {
		return nil //nolint:nilerr // the Pod's state is unknown
	}
	return whyEnded(p)
}

// stop closes the link. It ends the guest too, unless keepFiles says that the guest's files are yet to be fetched.
// If the guest or the link had ended already, stop returns what is known of the cause.
func (l *link) stop(keepFiles bool) error {
	hadEnded := l.HasEnded()
	if !hadEnded && !keepFiles {
		l.End()
		select {
		case <-l.Ended():
		case <-l.done:
		case <-time.After(endTimeout): // the Pod's deletion will end the guest
		}
	}
	l.disconnect()
	<-l.done
	if hadEnded {
		return l.awaitCause()
	}
	return l.err
}

// awaitCause waits for the kubelet to report why the Pod ended. It returns nil if that takes too long.
func (l *link) awaitCause() error {
	ctx, cancel := context.WithTimeout(context.Background(), statusTimeout)
	defer cancel()
	for {
		if cause := l.whyPodEnded(ctx); cause != nil {
			return cause
		}
		if !wake.Sleep(ctx, statusPollInterval) {
			return nil
		}
	}
}
