package providertest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

var persistenceCases = withPersistence(provider.Filesystem,
	newCase("EveryGenerationIsExact", func(e *env) { generations(e, sandbox.SnapshotOptions{}) }),
	newCase("ANameOutlivesItsManager", pauseAndResume),
	newCase("DirectoriesOutliveTheirImage", directoryPersistence),
	newCase("WhatLastsCanChange", changedPersistence),
	newCase("AVolumeHasOneWriter", volumes),
	newCase("ALifetimeEndsInASave", savedAtExpiry),
	newCase("RollbackKeepsTheNameAndVolumes", rollback),
	newCase("ATooDeepPathCostsNoOther", tooDeepPath),
	newCase("ATooLargeFileCostsNoOtherAndIsKept", tooLargeFile),
	newCase("AMountsWayIsCleared", displacedMount, provider.Subprocesses),
	newCase("ALateSecretIsNeverStored", lateSecret),
)

// resume resumes a named sandbox, and closes it when the case ends.
func (e *env) resume(m *sandbox.Manager, name string, changes sandbox.Spec) testSandbox {
	e.Helper()
	sb, err := m.Resume(e.ctx, name, changes)
	require.NoError(e, err)
	return e.wrap(sb)
}

// generations checks each of a chain of snapshots, while the older snapshots are removed.
func generations(e *env, opts sandbox.SnapshotOptions) {
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	wantLog := ""
	b.write("/g/0", "")
	if opts.Memory {
		b.startTally(0)
	}
	var ids []snapshot.ID
	for i := 1; i <= e.scaled(3, 10); i++ {
		if len(ids) > 1 {
			require.NoError(e, e.store().Remove(e.ctx, ids[len(ids)-2]))
			_, err := e.store().Collect(e.ctx)
			require.NoError(e, err)
		}
		wantLog += fmt.Sprint(i) //nolint:modernize // there are a few
		b.output(guest("append", "/g/log", fmt.Sprint(i)))
		b.output(guest("write", fmt.Sprint("/g/", i), ""))
		b.output(guest("remove", fmt.Sprint("/g/", i-1)))
		if opts.Memory {
			assert.Equal(e, i, b.askTally().count)
		}
		ids = append(ids, b.snapshot(opts))
		require.NoError(e, b.Close())

		b = e.create(sandbox.Spec{From: ids[len(ids)-1]})
		assert.ElementsMatch(e, []string{fmt.Sprint(i), "log"}, b.listNames("/g"))
		assert.Equal(e, wantLog, b.read("/g/log"))
	}
	info, err := e.store().Get(e.ctx, ids[len(ids)-1])
	require.NoError(e, err)
	assert.Equal(e, ids[len(ids)-2], info.Parent)
	assert.ErrorIs(e, e.tryCreate(sandbox.Spec{From: ids[0]}), sandbox.ErrNotFound)
}

// pauseAndResume checks that a name has one user at a time, outlives its manager, and is private to its namespace.
func pauseAndResume(e *env) {
	spec := sandbox.Spec{
		Name:        "Named.1",
		Persistence: sandbox.Filesystem,
		Env:         map[string]string{"KEPT": "yes"},
		Dir:         "/w",
	}
	b := e.create(spec)
	b.write("file", "one")
	assert.ErrorIs(e, e.tryCreate(spec), sandbox.ErrInUse)
	assert.ErrorIs(e, e.manager.Remove(e.ctx, spec.Name), sandbox.ErrInUse)
	require.NoError(e, b.Pause(e.ctx))
	assert.ErrorIs(e, b.Err(), sandbox.ErrClosed)
	assert.ErrorIs(e, e.tryCreate(spec), sandbox.ErrExists)

	later := e.open(e.T, e.stateDir)
	tenant, err := later.In("tenant")
	require.NoError(e, err)
	_, err = tenant.Resume(e.ctx, spec.Name, sandbox.Spec{})
	assert.ErrorIs(e, err, sandbox.ErrNotFound)
	b = e.resume(later, spec.Name, sandbox.Spec{Env: map[string]string{"NEW": "too"}})
	assert.Subset(e, strings.Fields(b.output(guest("env"))), []string{"KEPT=yes", "NEW=too"})
	b.output(guest("append", "file", " two"))
	_, err = tenant.Create(e.ctx, e.withDefaults(sandbox.Spec{From: b.snapshot(sandbox.SnapshotOptions{})}))
	assert.ErrorIs(e, err, sandbox.ErrNotFound, "an id grants nothing in another namespace")
	require.NoError(e, later.Shutdown(e.ctx))

	b = e.resume(e.manager, spec.Name, sandbox.Spec{})
	assert.Equal(e, "one two", b.read("file"))
	require.NoError(e, b.Close())
	require.NoError(e, e.manager.Remove(e.ctx, spec.Name))
	_, err = e.manager.Resume(e.ctx, spec.Name, sandbox.Spec{})
	assert.ErrorIs(e, err, sandbox.ErrNotFound)
}

// directoryPersistence checks that Directory persistence keeps only the mounts, which can then move to another
// image.
func directoryPersistence(e *env) {
	mounts := []sandbox.Mount{{Path: "/project"}}
	b := e.create(sandbox.Spec{Persistence: sandbox.Directory, Mounts: mounts})
	b.write("/project/kept", "x")
	b.write("/tmp/lost", "x")
	require.NoError(e, b.Close())

	changes := sandbox.Spec{Mounts: mounts}
	if e.caps.Has(provider.OCIImages) {
		changes.Image = e.imageWith(ocispec.ImageConfig{}, layer{file("patched", 0o644, "")})
	}
	b = e.resume(e.manager, b.Info().Name, changes)
	assert.Equal(e, []string{"kept"}, b.listNames("/project"))
	assert.Empty(e, b.listNames("/tmp"))
	assert.Equal(e, changes.Image != "", slices.Contains(b.listNames("/"), "patched"))
}

// volumes checks that a volume has one writer at a time, and is saved while it is in use.
func volumes(e *env) {
	spec := sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/data", Volume: "data"}}}
	b := e.create(spec)
	b.write("/data/log", "closed")
	assert.ErrorIs(e, b.Pause(e.ctx), sandbox.ErrInvalid)
	assert.ErrorIs(e, e.tryCreate(spec), sandbox.ErrInUse)
	assert.ErrorIs(e, e.manager.RemoveVolume(e.ctx, "data"), sandbox.ErrInUse)
	require.NoError(e, b.Close())

	frequentSaver := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, VolumeInterval: 200 * time.Millisecond})
	sb, err := frequentSaver.Create(e.ctx, e.withDefaults(sandbox.Spec{}))
	require.NoError(e, err)
	b = e.wrap(sb)
	require.NoError(e, b.Mount(e.ctx, sandbox.Mount{Path: "/elsewhere", Volume: "data"}))
	b.output(guest("append", "/elsewhere/log", ", then saved"))
	e.eventually("the volume is saved while it is in use", func() bool {
		list, err := e.store().List(e.ctx)
		require.NoError(e, err)
		return slices.ContainsFunc(list, func(s snapshot.Info) bool {
			return s.Owner == "volume data" && s.Size == int64(len("closed, then saved"))
		})
	})
	require.NoError(e, b.Close())
	require.NoError(e, e.manager.RemoveVolume(e.ctx, "data"))
	assert.ErrorIs(e, e.manager.RemoveVolume(e.ctx, "data"), sandbox.ErrNotFound)
}

// savedAtExpiry checks that every acknowledged write is saved when a lifetime ends.
func savedAtExpiry(e *env) {
	began := time.Now()
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem})
	require.NoError(e, b.Close())
	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{Lifetime: time.Second + time.Since(began)/2})
	acknowledged := 0
	for b.files.WriteFile(e.ctx, "/tmp/count", fmt.Append(nil, acknowledged+1), 0) == nil {
		acknowledged++
	}
	<-b.Done()
	assert.ErrorIs(e, b.Err(), sandbox.ErrExpired)
	require.NotZero(e, acknowledged)
	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{Lifetime: time.Hour})
	assert.Contains(e, []string{fmt.Sprint(acknowledged), fmt.Sprint(acknowledged + 1)}, b.read("/tmp/count"))
}

// rollback checks that a rollback restores the root's files, and keeps the name and the volumes.
func rollback(e *env) {
	b := e.create(sandbox.Spec{
		Name:        "rolled",
		Persistence: sandbox.Filesystem,
		Mounts:      []sandbox.Mount{{Path: "/v", Volume: "results"}},
	})
	b.write("/file", "good")
	good := b.snapshot(sandbox.SnapshotOptions{})
	b.write("/file", "bad")
	b.write("/v/result", "kept")
	_, err := b.Rollback(e.ctx, "000000")
	assert.ErrorIs(e, err, sandbox.ErrNotFound)
	b.write("/v/after", "a failed rollback leaves it running")

	sb, err := b.Rollback(e.ctx, good)
	require.NoError(e, err)
	assert.ErrorIs(e, b.Err(), sandbox.ErrClosed)
	b = e.wrap(sb)
	assert.Equal(e, "rolled", b.Info().Name)
	assert.Equal(e, "good", b.read("/file"))
	assert.Equal(e, []string{"after", "result"}, b.listNames("/v"))
	assert.ErrorIs(e, e.manager.RemoveVolume(e.ctx, "results"), sandbox.ErrInUse)
}

// displacedMount checks that a resume moves aside a file that is in the way of a mount.
func displacedMount(e *env) {
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem, Mounts: []sandbox.Mount{{Path: "/p/data"}}})
	b.write("/p/data/file", "kept")
	b.output(guest("rename", "/p", "/q"))
	b.write("/p", "in the way")
	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{})
	assert.Equal(e, "kept", b.read("/p/data/file"))
	assert.Equal(e, "in the way", b.read("/p.displaced-"+b.Info().ID))
}

// withPassword returns cmd with a secret in the variable PASSWORD.
func withPassword(cmd sandbox.Cmd) sandbox.Cmd {
	cmd.Secrets = map[string]egress.Source{
		"PASSWORD": egress.Func(func(context.Context) (string, error) { return "dummy-password", nil }),
	}
	return cmd
}

// lateSecret checks that a file with a command's secret is never saved, and that the other files are.
func lateSecret(e *env) {
	sb, err := e.manager.Create(e.ctx, e.withDefaults(sandbox.Spec{Persistence: sandbox.Filesystem}))
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	assert.False(e, b.Info().Marked)
	assert.Contains(e, b.output(withPassword(guest("env"))), "PASSWORD=dummy-password")
	assert.NotContains(e, b.output(guest("env")), "PASSWORD")
	assert.True(e, b.Info().Marked)

	b.write("/w/work", "kept")
	b.write("/w/history", "login dummy-password")
	assert.ErrorIs(e, b.Pause(e.ctx), sandbox.ErrSecret)
	b.output(guest("append", "/w/work", ", and more"))
	err = b.Close()
	assert.True(e, errors.Is(err, sandbox.ErrNotSaved) && errors.Is(err, sandbox.ErrSecret), err)
	assert.ErrorContains(e, err, "/w/history")
	assert.NotContains(e, err.Error(), "dummy-password")

	b = e.resume(e.manager, b.Info().Name, sandbox.Spec{})
	assert.Equal(e, []string{"work"}, b.listNames("/w"))
	assert.Equal(e, "kept, and more", b.read("/w/work"))
}

// changedPersistence checks that SetPersistence can give a running sandbox a name, and take the name away.
func changedPersistence(e *env) {
	b := e.create(sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/v", Volume: "beside-a-name"}}})
	b.write("/file", "from before the name")
	require.NoError(e, b.SetPersistence(e.ctx, sandbox.Filesystem, "named-later"))
	other := e.createDefault()
	require.ErrorIs(e, other.SetPersistence(e.ctx, sandbox.Filesystem, "named-later"), sandbox.ErrInUse)
	require.ErrorIs(e, b.SetPersistence(e.ctx, sandbox.Filesystem, "another"), sandbox.ErrInvalid)
	require.ErrorIs(e, b.SetPersistence(e.ctx, sandbox.Directory, ""), sandbox.ErrInvalid)
	require.NoError(e, b.Pause(e.ctx))

	b = e.resume(e.manager, "named-later", sandbox.Spec{})
	require.NoError(e, b.SetPersistence(e.ctx, sandbox.Ephemeral, ""))
	_, err := e.manager.Collect(e.ctx)
	require.NoError(e, err)
	assert.Equal(e, "from before the name",
		e.create(sandbox.Spec{From: b.snapshot(sandbox.SnapshotOptions{})}).read("/file"))
	b.write("/v/file", "kept")
	require.NoError(e, b.Close())
	_, err = e.manager.Resume(e.ctx, "named-later", sandbox.Spec{})
	require.ErrorIs(e, err, sandbox.ErrNotFound)
	require.NoError(e, other.Mount(e.ctx, sandbox.Mount{Path: "/v", Volume: "beside-a-name"}))
	assert.Equal(e, "kept", other.read("/v/file"))
	closeErr := other.Close()
	removeErr := e.manager.RemoveVolume(e.ctx, "beside-a-name")
	require.NoError(e, errors.Join(closeErr, removeErr))
}
