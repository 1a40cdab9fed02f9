// Package buildhost is what package build needs of a manager beyond its public API. A manager holds a [Host] in a
// handle.
package buildhost

import (
	"context"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/provider"
)

// A Host is one namespace of a manager.
type Host struct {
	Images *built.Store
	// CacheDir and Progress are as in the manager's configuration.
	CacheDir string
	Progress func(provider.Progress)

	// AdmitImage resolves a reference, and holds it to the ceiling.
	AdmitImage func(text string) (imageref.Ref, error)
	// CheckHostPath refuses a resolved path that has the manager's own files in it.
	CheckHostPath func(path string) error
	// GateOf returns the gate of one of the manager's sandboxes.
	GateOf func(sandbox any) Gate
	// CollectImages frees what no image needs, and the steps that were last used before stepsSince.
	CollectImages func(ctx context.Context, stepsSince time.Time) (freed int64, _ error)
}

// A Gate is a sandbox's way out.
type Gate interface {
	// Gateway returns nil if the sandbox has no policy.
	Gateway() *egress.Gateway
	// Env returns the variables that commands get for the gateway.
	Env(ctx context.Context) map[string]string
	// Denials returns the first few destinations that were denied.
	Denials() []egress.Event
}
