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
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/text/specfile"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

// openManager tells the listeners what the gateways do.
func openManager(ctx context.Context, listeners ...func(egress.Event)) (*sandbox.Manager, error) {
	cfg, err := managerConfig(ctx, listeners...)
	if err != nil {
		return nil, err
	}
	return sandbox.Open(ctx, cfg)
}

func managerConfig(ctx context.Context, listeners ...func(egress.Event)) (sandbox.Config, error) {
	cfg := sandbox.Config{
		Providers: auto.Providers(), DefaultImage: "host", Progress: terminalProgress(standardError),
		MemoryDir: os.Getenv("SANDBOX_MEMORY_DIR"), OnEvent: showRecovery,
		Budget: sandbox.Budget{Overcommit: math.Inf(1)}, // one sandbox may have any limit; what it uses is still watched
	}
	listeners = append(listeners, showDenials())
	cfg.Egress.OnEvent = func(e egress.Event) {
		for _, tell := range listeners {
			tell(e)
		}
	}
	if size := os.Getenv("SANDBOX_MAX_CACHE"); size != "" {
		if err := (*specfile.Size)(&cfg.MaxCache).UnmarshalText([]byte(size)); err != nil {
			return cfg, fmt.Errorf("SANDBOX_MAX_CACHE: %w", err)
		}
	}
	if path := os.Getenv("SANDBOX_KEY_FILE"); path != "" {
		key, err := os.ReadFile(path)
		if err == nil && len(key) == 0 {
			err = errors.New("the file is empty")
		}
		if err != nil {
			return cfg, fmt.Errorf("SANDBOX_KEY_FILE: %w", err)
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

// openRemote leaves the bucket to be closed by the end of the program.
func openRemote(ctx context.Context, address string) (snapshot.Remote, error) {
	// By default a directory is written through the temporary one, which may be on another
	// filesystem, and each file has a second beside it that is not replaced whole.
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

// managing makes a command of work, which a signal cancels.
func managing(work func(ctx context.Context, m *sandbox.Manager, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		ctx, stop := signal.NotifyContext(cmd.Context(), forwarded...)
		defer stop()
		m, err := openManager(ctx)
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

// storing is like managing, for work on the snapshots alone.
func storing(work func(ctx context.Context, store *snapshot.Store, args []string) error) func(*cobra.Command, []string) error {
	return managing(func(ctx context.Context, m *sandbox.Manager, args []string) error {
		store, err := m.Snapshots()
		if err != nil {
			return err
		}
		return work(ctx, store, args)
	})
}
