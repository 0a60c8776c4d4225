package etcd

import (
	"fmt"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
)

func TestARegistrationIsAsDocumented(t *testing.T) {
	s := newSite(t, etcdtest.Options{})
	self := s.member("gpu 7", 7400)
	group := testutil.Must(Join(t.Context(), s.opts, self.Name, self.Address))(t)
	defer group.Close(t.Context())
	s.await(group, nil)
	var lines []string
	for _, kv := range testutil.Must(s.server.Client().Get(t.Context(), "/", clientv3.WithPrefix()))(t).Kvs {
		folder := string(kv.Key[:strings.LastIndexByte(string(kv.Key), '/')])
		lines = append(lines, fmt.Sprintf("%s/RANDOM, leased %t: %s", folder, kv.Lease != 0, kv.Value))
	}
	testutil.Pinned(t, "wire/etcd.txt", lines)
}
