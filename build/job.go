package build

import (
	"context"
	"fmt"
	"os"
	"path"
	"strconv"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/passwd"
)

// A job is one instruction that may change files.
type job struct {
	*builder
	stage *stage
	// sources has the image of each --from.
	sources map[string]draftImage
	// step is what is reported at its end.
	step *Step
	// secretValues are those of the late secrets that it has been given.
	secretValues []string
}

// keyVersion is raised when some step would give another layer than before.
const keyVersion = 1

// key returns the digest of the layers so far and of all else that a step's result depends on.
func (j *job) key(inputs ...any) digest.Digest {
	digester := digest.Canonical.Digester()
	// %q tells apart what JSON would not, such as texts that are not UTF-8.
	fmt.Fprintf(digester.Hash(), "%d %q %#v", keyVersion, j.stage.image.RootFS.DiffIDs, inputs)
	return digester.Digest()
}

// findCached returns an earlier build's result for a key.
func (j *job) findCached(key digest.Digest) (result built.Step, found bool) {
	isForced := j.opts.NoCache || j.opts.NoCacheFrom > 0 && j.step.Line >= j.opts.NoCacheFrom
	if !isForced {
		result, j.step.Cached = j.store.FindStep(key)
	}
	return result, j.step.Cached
}

// cached returns an earlier build's result for a key, or else makes the result and stores it.
func (j *job) cached(key digest.Digest, produce func() (built.Step, error)) (built.Step, error) {
	if result, found := j.findCached(key); found {
		return result, nil
	}
	result, err := produce()
	if err != nil {
		return built.Step{}, err
	}
	return result, j.store.PutStep(key, result)
}

// filesOf returns the files of an image.
func (s *session) filesOf(ctx context.Context, img draftImage) (files, error) {
	if len(img.layers) == 0 {
		return noFiles{}, nil
	}
	ref, release, err := s.lend(img)
	if err != nil {
		return nil, err
	}
	defer release()
	return s.unpack(ctx, ref, false)
}

// sourceFiles returns the files of a --from, or the context if from is empty.
func (j *job) sourceFiles(ctx context.Context, from string) (files, error) {
	if from == "" {
		return j.context, nil
	}
	return j.filesOf(ctx, j.sources[from])
}

// absolute returns a path of the image, which starts at the working directory unless it is absolute.
func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.image.Config.WorkingDir, name)
}

// ownerIn returns the ids of USER[:GROUP] in an image. A number alone is its own group too.
func ownerIn(image files, text string) (tree.Owner, error) {
	if text == "" {
		return tree.Owner{}, nil
	}
	if id, err := strconv.ParseUint(text, 10, 32); err == nil {
		return tree.Owner{UID: uint32(id), GID: uint32(id)}, nil
	}
	found, err := passwd.LookUp(text, func(name string) (*os.File, error) { return openRegular(image, name) })
	if err != nil && (text == "root" || text == "root:root") {
		return tree.Owner{}, nil
	}
	if err != nil {
		return tree.Owner{}, fmt.Errorf("%w: the image has no %.80q", sandbox.ErrUnknownUser, text)
	}
	return tree.Owner{UID: uint32(found.Uid), GID: uint32(found.Gid)}, nil
}

// workdir obeys WORKDIR. A directory that it makes belongs to the present user.
func (j *job) workdir(ctx context.Context, command *instructions.WorkdirCommand) (built.Step, error) {
	config := &j.stage.image.Config
	config.WorkingDir = j.stage.absolute(command.Path)
	return j.cached(j.key("WORKDIR", config.WorkingDir, config.User), func() (built.Step, error) {
		image, err := j.filesOf(ctx, j.stage.image)
		if err != nil {
			return built.Step{}, err
		}
		return j.writeLayer(ctx, func(w *layerWriter) error {
			p := newPlacer(w, image)
			p.owner, _ = ownerIn(image, config.User) // a later step may add the user
			dir, err := resolve(image, config.WorkingDir)
			if err != nil {
				return err
			}
			if found, err := image.lstat(dir); err == nil && found.Mode.IsDir() {
				return nil
			}
			return p.listDir(dir)
		})
	})
}
