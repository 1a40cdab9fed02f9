package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"os"
	"os/signal"
	"strconv"

	"github.com/spf13/cobra"
	"gocloud.dev/blob"
	"gocloud.dev/blob/fileblob"
	_ "gocloud.dev/blob/s3blob"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

// openManager opens the manager that the environment describes. The listeners get the gateways' events.
func openManager(
	ctx context.Context, providers []sandbox.Provider, listeners ...func(egress.Event),
) (*sandbox.Manager, error) {
	cfg, err := managerConfig(ctx, providers, listeners...)
	if err != nil {
		return nil, err
	}
	return sandbox.Open(ctx, cfg)
}

// managerConfig returns the manager's configuration, with what the SANDBOX_ variables set.
func managerConfig(
	ctx context.Context, providers []sandbox.Provider, listeners ...func(egress.Event),
) (sandbox.Config, error) {
	cfg := sandbox.Config{
		Providers: providers, DefaultImage: "host", Progress: terminalProgress(standardError),
		MemoryDir: os.Getenv("SANDBOX_MEMORY_DIR"), OnEvent: showRecovery, ReportRefusals: true, Build: buildOnDemand,
		// A single sandbox may have any limit. What it really uses is still watched.
		Budget: sandbox.Budget{Overcommit: math.Inf(1)},
	}
	listeners = append(listeners, showDenials())
	cfg.Egress.OnEvent = func(e egress.Event) {
		for _, listener := range listeners {
			listener(e)
		}
	}
	if err := readMaxCache(&cfg.MaxCache); err != nil {
		return cfg, err
	}
	if path := os.Getenv("SANDBOX_KEY_FILE"); path != "" {
		key, err := os.ReadFile(path)
		if err != nil {
			return cfg, fmt.Errorf("SANDBOX_KEY_FILE: %w", err)
		}
		if len(key) == 0 {
			return cfg, errors.New("SANDBOX_KEY_FILE: the file is empty")
		}
		cfg.Snapshots.Key = string(key)
	}
	if address := os.Getenv("SANDBOX_REMOTE"); address != "" {
		remote, err := openRemote(ctx, address)
		if err != nil {
			return cfg, fmt.Errorf("SANDBOX_REMOTE: %w", err)
		}
		cfg.RemoteStore = func(string) snapshot.Remote { return remote }
	}
	var err error
	if cfg.ShareNames, err = strconv.ParseBool(cmp.Or(os.Getenv("SANDBOX_SHARE_NAMES"), "0")); err != nil {
		return cfg, errors.New("SANDBOX_SHARE_NAMES: use 1 or 0")
	}
	return cfg, nil
}

// readMaxCache sets limit, if the environment gives one.
func readMaxCache(limit *int64) error {
	if size := os.Getenv("SANDBOX_MAX_CACHE"); size != "" {
		if err := (*specfile.Size)(limit).UnmarshalText([]byte(size)); err != nil {
			return fmt.Errorf("SANDBOX_MAX_CACHE: %w", err)
		}
	}
	return nil
}

// openRemote opens the bucket at a URL. The bucket stays open until the program ends.
func openRemote(ctx context.Context, address string) (snapshot.Remote, error) {
	// By default fileblob writes through the temporary directory, which may be on another filesystem, and
	// gives each file a second file of metadata, which is not replaced in one step.
	if dir, err := url.Parse(address); err == nil && dir.Scheme == fileblob.Scheme {
		query := dir.Query()
		for name, value := range map[string]string{"no_tmp_dir": "true", "metadata": "skip"} {
			if !query.Has(name) {
				query.Set(name, value)
			}
		}
		dir.RawQuery = query.Encode()
		address = dir.String()
	}
	bucket, err := blob.OpenBucket(ctx, address)
	if err != nil {
		return nil, err
	}
	return cloud.Remote(bucket), nil
}

// withManager makes a command that opens the manager, calls work, and closes the manager. A signal cancels
// the context of work.
func withManager(work func(ctx context.Context, m *sandbox.Manager, args []string) error) runFunc {
	return func(cmd *cobra.Command, args []string) error {
		ctx, stop := signal.NotifyContext(cmd.Context(), stopSignals...)
		defer stop()
		providers, err := new(clusterFlags).providers(nil)
		if err != nil {
			return err
		}
		m, err := openManager(ctx, providers)
		if err != nil {
			return err
		}
		err = work(ctx, m, args)
		if closeErr := m.Close(); closeErr != nil {
			return errors.Join(err, closeErr)
		}
		return err
	}
}

// withStore is like withManager, for work that needs only the snapshots.
func withStore(work func(ctx context.Context, store *snapshot.Store, args []string) error) runFunc {
	return withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
		store, err := m.Snapshots()
		if err != nil {
			return err
		}
		return work(ctx, store, args)
	})
}

// showRecovery says what became of a sandbox whose owner died.
func showRecovery(event sandbox.Event) {
	if event.Kind != sandbox.EventRecovered {
		return
	}
	what := describeNames(event.Sandbox.Name, event.Sandbox.Volumes)
	outcome := "its files are saved as they were at the end"
	if event.Err != nil {
		outcome = forUser(event.Err.Error())
	}
	if event.Sandbox.Labels[sandbox.KeptLabel] != "" {
		outcome += "; `sandbox changes " + event.Sandbox.Name + "` gets its workspace's changes"
	}
	fmt.Fprintln(standardError, printable.Line(fmt.Sprintf("sandbox: the owner of %s died; %s", what, outcome)))
}
