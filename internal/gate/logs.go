package gate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/provider"
)

// ErrNoAudit is the use of a manager's logs when it keeps none.
var ErrNoAudit = fmt.Errorf("sandbox: Config.NoAudit is set: %w", errors.ErrUnsupported)

// Logs is a store of signed logs. The zero value records nothing.
type Logs struct{ store *audit.Store }

// OpenLogs opens the store that has all namespaces' logs.
func OpenLogs(dir string, opts audit.Options) (Logs, error) {
	store, err := audit.Open(dir, opts)
	if err != nil {
		return Logs{}, fmt.Errorf("nothing could be recorded: %w", err)
	}
	return Logs{store}, nil
}

// In returns one namespace's logs.
func (l Logs) In(namespace string) Logs {
	if l.store == nil {
		return l
	}
	return Logs{handle.Value(l.store).Sub(namespace)}
}

// Store returns the public form of the logs, or ErrNoAudit.
func (l Logs) Store() (*audit.Store, error) {
	if l.store == nil {
		return nil, ErrNoAudit
	}
	return l.store, nil
}

// Remove deletes a log that is not open.
func (l Logs) Remove(id string) error {
	if l.store == nil {
		return ErrNoAudit
	}
	return handle.Value(l.store).Remove(id)
}

// Recover says in a dead owner's log that the owner died, which an export would otherwise say later, and for how long
// the sandbox ran on.
func (l Logs) Recover(ctx context.Context, id string, unowned provider.Unowned) error {
	if l.store == nil || id == "" {
		return nil
	}
	if unowned.Since.IsZero() {
		return handle.Value(l.store).Recover(ctx, id)
	}
	log, err := l.resume(ctx, id, time.Second)
	if err != nil {
		return err
	}
	_, _ = log.Note(unownedGap(unowned.Since, unowned.Until)) // Close reports a failure
	return log.Close("it ended with no owner")
}

// Collect deletes the logs that are past their limits, but for those in keep, and counts them.
func (l Logs) Collect(ctx context.Context, keep map[string]bool) (int, error) {
	if l.store == nil {
		return 0, nil
	}
	deleted, err := handle.Value(l.store).Collect(ctx, keep)
	return len(deleted), err
}

// A logWriter is an open log, of a type that package audit does not export.
type logWriter interface {
	ID() string
	Append(...audit.Record) (seq int64, _ error)
	Note(...audit.Record) (seq int64, _ error)
	Hide(value string)
	HideSandboxEnv(env map[string]string)
	HideCommandEnv(env map[string]string)
	Guessed() [][]byte
	HideGuessed(values [][]byte)
	Sync() (audit.Head, error)
	MoveTo(*audit.Store) error
	Failed() <-chan struct{}
	Err() error
	Close(reason string) error
	Discard(reason string) error
}

func (l Logs) create(id string) (logWriter, error) {
	log, err := handle.Value(l.store).Create(id)
	if err != nil {
		return nil, err
	}
	return log, nil
}

// resume opens a log again. It waits up to maxWait for one that is in use, since an
// export may hold a log for a moment, to close it after a crash.
func (l Logs) resume(ctx context.Context, id string, maxWait time.Duration) (logWriter, error) {
	if id == "" {
		return nil, fmt.Errorf("%w: the sandbox's last run kept no log", audit.ErrNotFound)
	}
	deadline := time.Now().Add(maxWait)
	for {
		log, err := handle.Value(l.store).Resume(ctx, id)
		if err == nil {
			return log, nil
		}
		if !errors.Is(err, audit.ErrInUse) || ctx.Err() != nil || !time.Now().Before(deadline) {
			return nil, err
		}
		time.Sleep(5 * time.Millisecond)
	}
}
