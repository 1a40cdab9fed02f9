//go:build linux

package image

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/cpu"

	"github.com/sandbox/sandbox/provider"
)

var (
	// baseline matches the architecture's oldest variant. It is preferred, so that a tag is the same image on all of a
	// fleet's machines.
	baseline    = platforms.Only(platforms.DefaultSpec())
	thisMachine = platforms.Only(machinePlatform())
)

// machinePlatform returns this machine's platform, with the highest x86-64 variant that its processor supports.
func machinePlatform() ocispec.Platform {
	p := platforms.DefaultSpec()
	x := &cpu.X86
	for level, has := range []bool{
		x.HasCX16 && x.HasPOPCNT && x.HasSSE3 && x.HasSSSE3 && x.HasSSE41 && x.HasSSE42,
		x.HasAVX && x.HasAVX2 && x.HasBMI1 && x.HasBMI2 && x.HasFMA,
		x.HasAVX512F && x.HasAVX512BW && x.HasAVX512CD && x.HasAVX512DQ && x.HasAVX512VL,
	} {
		if !has {
			break
		}
		p.Variant = fmt.Sprint("v", level+2)
	}
	return p
}

// runsHere reports whether this machine can run an image for p. It leaves out the 32-bit platforms that containerd
// would take, since no engine runs them.
func runsHere(p *ocispec.Platform) bool {
	return p == nil || platforms.Normalize(*p).Architecture == runtime.GOARCH && thisMachine.Match(*p)
}

// wrongPlatform returns the error for an image that exists only for the platforms in found.
func wrongPlatform(found ...string) error {
	return badImage("the image is built for %.200q; use one for linux/%s", strings.Join(found, ", "), runtime.GOARCH)
}

// withoutArtifacts drops signatures and whatever else is not an image. If there is
// no image it drops nothing, so that the error can say what there is.
func withoutArtifacts(choices []ocispec.Descriptor) []ocispec.Descriptor {
	left := slices.DeleteFunc(slices.Clone(choices), func(d ocispec.Descriptor) bool {
		return !images.IsManifestType(d.MediaType) && !images.IsIndexType(d.MediaType) ||
			d.ArtifactType != "" && !images.IsConfigType(d.ArtifactType) ||
			d.Annotations[images.AnnotationManifestSubject] != ""
	})
	if len(left) == 0 {
		return choices
	}
	return left
}

// pickPlatform returns the choice that suits this machine best.
func pickPlatform(choices []ocispec.Descriptor) (ocispec.Descriptor, error) {
	var best *ocispec.Descriptor
	var others []string
	for _, choice := range withoutArtifacts(choices) {
		switch p := choice.Platform; {
		case !runsHere(p):
			others = append(others, platforms.Format(*p))
		case best == nil, p != nil && (best.Platform == nil || baseline.Less(*p, *best.Platform)):
			best = &choice
		}
	}
	if best == nil {
		return ocispec.Descriptor{}, wrongPlatform(slices.Compact(others)...)
	}
	return *best, nil
}

// pickTag chooses from the top of a layout. Without a tag, there must be one
// image, though it may have several names or platforms.
func pickTag(choices []ocispec.Descriptor, tag, remedy string) (ocispec.Descriptor, error) {
	var names []string
	var matching []ocispec.Descriptor
	for _, choice := range choices {
		names = append(names, nameOf(choice))
		if tag == "" || tag == nameOf(choice) || tag == choice.Annotations[ocispec.AnnotationRefName] {
			matching = append(matching, choice)
		}
	}
	slices.Sort(names)
	known := strings.Join(slices.Compact(names), ", ")
	if len(matching) == 0 {
		return ocispec.Descriptor{}, fmt.Errorf("%w: the known tags are %.500q", provider.ErrImageNotFound, known)
	}
	best, err := pickPlatform(matching)
	isOtherImage := func(d ocispec.Descriptor) bool {
		return d.Digest != best.Digest && runsHere(d.Platform) &&
			(nameOf(d) != nameOf(best) || nameOf(d) == "" && variantOf(d) == variantOf(best))
	}
	if err == nil && tag == "" && slices.ContainsFunc(withoutArtifacts(matching), isOtherImage) {
		return ocispec.Descriptor{}, badImage("the layout or archive holds several images, tagged %.500q; %s", known, remedy)
	}
	return best, err
}

// nameOf returns the name of an image in a layout. It prefers containerd's annotation, since `docker save` puts only
// the tag in the standard one.
func nameOf(d ocispec.Descriptor) string {
	return cmp.Or(d.Annotations[images.AnnotationImageName], d.Annotations[ocispec.AnnotationRefName])
}

// variantOf returns the processor variant that d is built for, or "".
func variantOf(d ocispec.Descriptor) string {
	if d.Platform == nil {
		return ""
	}
	return platforms.Normalize(*d.Platform).Variant
}
