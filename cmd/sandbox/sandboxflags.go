package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

// sandboxFlags are the flags of a command that has one sandbox from its start to its end: run and mcp.
type sandboxFlags struct {
	specFlags
	workspace workspaceFlags
	bundle    string
	// alwaysCloses says that end closes even a sandbox that could outlive this program.
	alwaysCloses bool
	// isPrepared is set by createOrResume, if a workspace can only have come with --from.
	isPrepared bool
}

func (f *sandboxFlags) register(flags *pflag.FlagSet) {
	f.specFlags.register(flags)
	f.workspace.register(flags)
	flags.StringVar(&f.bundle, "audit-bundle", "", "write the signed record to `FILE` at the end")
}

// build returns the spec that the flags describe, and checks that the output files can be written.
func (f *sandboxFlags) build() (sandbox.Spec, error) {
	spec, err := f.specFlags.build()
	if err != nil {
		return spec, err
	}
	f.devContainer.addTo(&spec, &f.workspace)
	if err := f.workspace.addTo(&spec); err != nil {
		return spec, err
	}
	return spec, checkOutput("--audit-bundle", f.bundle)
}

// createOrResume starts the sandbox, and tells of what its last save lacks.
func (f *sandboxFlags) createOrResume(
	ctx context.Context, m *sandbox.Manager, spec sandbox.Spec,
) (sandbox.Sandbox, error) {
	if err := f.devContainer.chooseImage(ctx, m, &spec); err != nil {
		return nil, err
	}
	if err := f.devContainer.startServices(ctx, m, &spec); err != nil {
		return nil, err
	}
	sb, isResumed, err := createOrResume(ctx, m, spec, f.workspace.dir != "")
	for f.state.waits && errors.Is(err, sandbox.ErrInUse) && wake.Sleep(ctx, 50*time.Millisecond) {
		sb, isResumed, err = createOrResume(ctx, m, spec, f.workspace.dir != "")
	}
	if err != nil {
		return nil, errors.Join(err, f.devContainer.stopServices(ctx))
	}
	mountsWorkspace := func(m sandbox.Mount) bool { return path.Clean(m.Path) == sandbox.WorkspaceDir }
	f.isPrepared = !isResumed && !slices.ContainsFunc(spec.Mounts, mountsWorkspace)
	tellLosses(sb.Info().Losses)
	return sb, nil
}

// furnish gives the sandbox its workspace, and runs a dev container's set-up commands.
func (f *sandboxFlags) furnish(ctx context.Context, sb sandbox.Sandbox) error {
	if err := f.workspace.mount(ctx, sb, f.isPrepared); err != nil {
		return err
	}
	return f.devContainer.setUp(ctx, sb)
}

// finish delivers or keeps the workspace's changes, and ends the sandbox. It tells the user
// of each failure, and returns exitFailed if there was any.
func (f *sandboxFlags) finish(
	ctx context.Context, m *sandbox.Manager, sb sandbox.Sandbox, mayApply bool, earlierLogs ...string,
) exitStatus {
	out := f.workspace.deliverAtEnd(ctx, sb, mayApply)
	endErr := f.end(ctx, m, sb, earlierLogs...)
	// A second Close only repeats the error of the first. endErr has that error, so out.err need not repeat it.
	if closeErr := sb.Close(); closeErr != nil && errors.Is(out.err, closeErr) {
		out.err = errors.New("the changes are not delivered, since the last save lacks something")
	}
	status := tellFailure(errors.Join(out.err, endErr))
	lastErr := f.workspace.tellWhereWorkIs(ctx, m, sb, out)
	return cmp.Or(tellFailure(lastErr), status)
}

// end closes or detaches the sandbox, and then writes the bundle of --audit-bundle, which can so say how the sandbox
// ended. The logs from before the sandbox's rollbacks get numbered bundles beside it.
func (f *sandboxFlags) end(ctx context.Context, m *sandbox.Manager, sb sandbox.Sandbox, earlierLogs ...string) error {
	if !f.alwaysCloses && sb.Info().Outlive > 0 {
		if err := sb.Detach(ctx); err != nil && sb.Err() == nil {
			tell("%s; it is stopped instead", forUser(err.Error()))
		}
	}
	closeErr := errors.Join(sb.Close(), f.devContainer.stopServices(ctx))
	if f.bundle == "" {
		return closeErr
	}
	logs, err := m.Audit()
	if err != nil {
		return errors.Join(closeErr, err)
	}
	export := func(log, path string) error {
		return writeOutput(path, func(w io.Writer) error { return logs.Export(ctx, log, w) })
	}
	errs := []error{closeErr}
	for i, log := range earlierLogs {
		errs = append(errs, export(log, fmt.Sprint(f.bundle, ".", i+1)))
	}
	errs = append(errs, export(sb.Info().Log, f.bundle))
	return errors.Join(errs...)
}
