package sandbox

import (
	"context"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"
)

// An EventKind is a step in a sandbox's life. More may be added.
type EventKind string

// The kinds of [Event].
const (
	// EventStarted is a sandbox that is ready, in a pool or for a caller.
	EventStarted EventKind = "started"
	// EventClaimed is one that has left its pool for a caller.
	EventClaimed EventKind = "claimed"
	// EventResized is a change of limits.
	EventResized EventKind = "resized"
	// EventVolumesSaved comes at each [Config.VolumeInterval], with Err if the save failed or left out a path.
	EventVolumesSaved EventKind = "volumes-saved"
	// EventHeld is one that timed out and could not be saved. See [Config.UnsavedGrace].
	EventHeld EventKind = "held"
	// EventEnded has Err unless it was closed or paused, and all went well.
	EventEnded EventKind = "ended"
	// EventRecovered is a [Recovery].
	EventRecovered EventKind = "recovered"
	// EventRefillFailed is a pool's. It will try again.
	EventRefillFailed EventKind = "refill-failed"
)

// An Event is something that happened to a sandbox.
type Event struct {
	Kind    EventKind
	Time    time.Time
	Sandbox Listing
	Err     error
}

func (b *box) announce(kind EventKind, err error) {
	b.shared.emit(Event{Kind: kind, Sandbox: b.listing(), Err: err})
}

func (s *shared) emit(e Event) {
	ctx, sb := context.Background(), e.Sandbox
	s.telemetry.events.Add(ctx, 1, metric.WithAttributes(eventKey.String(string(e.Kind)), providerKey.String(sb.Provider), failedKey.Bool(e.Err != nil)))
	level, attrs := slog.LevelInfo, []slog.Attr{slog.String("provider", sb.Provider), slog.String("namespace", sb.Namespace)}
	for _, attr := range []slog.Attr{slog.String("id", sb.ID), slog.String("name", sb.Name)} {
		if attr.Value.String() != "" {
			attrs = append(attrs, attr)
		}
	}
	if e.Err != nil {
		level, attrs = slog.LevelWarn, append(attrs, slog.Any("error", e.Err))
	}
	s.cfg.Logger.LogAttrs(ctx, level, "sandbox "+string(e.Kind), attrs...)
	if e.Time = time.Now(); s.cfg.OnEvent != nil {
		s.cfg.OnEvent(e)
	}
}
