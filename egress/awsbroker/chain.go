package awsbroker

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"golang.org/x/sync/singleflight"
)

const (
	// renewEarly is how long before they expire credentials are fetched again.
	renewEarly   = time.Minute
	chainTimeout = time.Minute
)

// A chain finds credentials as the SDK does. It keeps those that expire, and looks for any others at each use, so that
// a key can rotate.
type chain struct {
	profile  string
	last     atomic.Pointer[aws.Credentials]
	fetching singleflight.Group
}

func (c *chain) Retrieve(ctx context.Context) (aws.Credentials, error) {
	if last := c.last.Load(); last != nil && last.CanExpire && time.Until(last.Expires) > renewEarly {
		return *last, nil
	}
	select {
	case result := <-c.fetching.DoChan("", func() (any, error) { return c.fetch() }):
		return result.Val.(aws.Credentials), result.Err
	case <-ctx.Done():
		return aws.Credentials{}, ctx.Err()
	}
}

// fetch has a context of its own, since other requests wait for it when the first has gone.
func (c *chain) fetch() (aws.Credentials, error) {
	ctx, cancel := context.WithTimeout(context.Background(), chainTimeout)
	defer cancel()
	loaded, err := config.LoadDefaultConfig(ctx, config.WithSharedConfigProfile(c.profile))
	if err != nil {
		return aws.Credentials{}, err
	}
	found, err := loaded.Credentials.Retrieve(ctx)
	if err == nil {
		c.last.Store(&found)
	}
	return found, err
}
