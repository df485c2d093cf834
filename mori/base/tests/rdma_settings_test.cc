// The variables of a site's RDMA network: mori's own, AMD's and NCCL's.
#include "mori/base/nccl_list.h"
#include "mori/base/settings.h"
#include "mori/base/tests/surroundings.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using Variables = std::initializer_list<std::pair<const char*, const char*>>;

absl::StatusOr<Settings> With(Variables variables) {
  clearenv();  // NOLINT(concurrency-mt-unsafe): there is one thread
  const ScopedVariables set(variables);
  return ReadSettings();
}
RdmaSettings Rdma(Variables variables) { return With(variables).value().rdma; }

TEST(RdmaSettingsTest, NcclsAreTheDefaults) {
  EXPECT_EQ(Rdma({}), RdmaSettings{});
  EXPECT_EQ(Rdma({{"NCCL_IB_TC", "0x68"},
                  {"NCCL_IB_SL", " 3 "},
                  {"NCCL_IB_GID_INDEX", "5"},
                  {"NCCL_IB_PKEY", "1"},
                  {"NCCL_IB_TIMEOUT", "22"},
                  {"NCCL_IB_RETRY_CNT", "7"},
                  {"NCCL_IB_PCI_RELAXED_ORDERING", "1"},
                  {"NCCL_CROSS_NIC", "0"},
                  {"NCCL_IB_DISABLE", "1"}}),
            (RdmaSettings{.traffic_class = 104,
                          .service_level = 3,
                          .gid_index = 5,
                          .partition_index = 1,
                          .ack_timeout = 22,
                          .retries = 7,
                          .relaxed_ordering = true,
                          .cross_nic = false,
                          .avoid_verbs = true,
                          .gid_variable = "NCCL_IB_GID_INDEX",
                          .partition_variable = "NCCL_IB_PKEY"}));
  const RdmaSettings keyed = Rdma({{"NCCL_IB_PKEY", "1"}, {"NCCL_IB_PKEY_VALUE", "0X8012"}});
  EXPECT_EQ(keyed.partition_key, 0x8012);
  EXPECT_EQ(keyed.partition_index, std::nullopt);
}

TEST(RdmaSettingsTest, NcclsOwnDefaultsChooseNothing) {
  CapturedLog log;
  EXPECT_EQ(Rdma({{"NCCL_IB_TC", "-1"},
                  {"NCCL_IB_SL", "-1"},
                  {"NCCL_IB_PKEY_VALUE", "-1"},
                  {"NCCL_IB_PCI_RELAXED_ORDERING", "2"},
                  {"NCCL_CROSS_NIC", "2"},
                  {"NCCL_IB_DISABLE", "0"}}),
            RdmaSettings{});
  EXPECT_EQ(Rdma({{"NCCL_IB_GID_INDEX", "-1"}}).gid_index, std::nullopt);
  EXPECT_THAT(log.Take(), IsEmpty());
}

TEST(RdmaSettingsTest, MorisOwnComeFirst) {
  EXPECT_EQ(Rdma({{"MORI_RDMA_TC", "0"}, {"MORI_IO_TC", "4"}, {"NCCL_IB_TC", "8"}}).traffic_class,
            0);
  EXPECT_EQ(Rdma({{"MORI_IO_TC", "4"}, {"NCCL_IB_TC", "8"}}).traffic_class, 4);
  EXPECT_EQ(Rdma({{"MORI_RDMA_TC", "Auto"}, {"NCCL_IB_TC", "8"}}).traffic_class, std::nullopt);
  EXPECT_EQ(Rdma({{"MORI_RDMA_SL", "1"}, {"NCCL_IB_SL", "2"}}).service_level, 1);
  EXPECT_EQ(Rdma({{"MORI_IO_SL", "1"}, {"NCCL_IB_SL", "2"}}).service_level, 1);
  EXPECT_EQ(Rdma({{"MORI_RDMA_GID_INDEX", "1"}, {"MORI_IB_GID_INDEX", "2"}}).gid_index, 1);
  EXPECT_EQ(Rdma({{"MORI_IB_GID_INDEX", "-1"}, {"NCCL_IB_GID_INDEX", "3"}}).gid_index,
            std::nullopt);
  EXPECT_EQ(Rdma({{"MORI_RDMA_PKEY", "0x12"}, {"NCCL_IB_PKEY_VALUE", "1"}}).partition_key, 0x12);
  EXPECT_EQ(Rdma({{"MORI_RDMA_PKEY", "auto"}, {"NCCL_IB_PKEY", "1"}}).partition_index,
            std::nullopt);
  EXPECT_EQ(Rdma({{"MORI_RDMA_ACK_TIMEOUT", "14"}, {"NCCL_IB_TIMEOUT", "22"}}).ack_timeout, 14);
  EXPECT_EQ(Rdma({{"MORI_RDMA_RETRIES", "0"}, {"NCCL_IB_RETRY_CNT", "7"}}).retries, 0);
  EXPECT_TRUE(Rdma({{"MORI_RDMA_CROSS_NIC", "Yes"}, {"NCCL_CROSS_NIC", "0"}}).cross_nic);
  EXPECT_TRUE(Rdma({{"MORI_IB_ENABLE_RELAXED_ORDERING", "1"}}).relaxed_ordering);
  EXPECT_FALSE(Rdma({{"MORI_RDMA_RELAXED_ORDERING", "off"}, {"NCCL_IB_PCI_RELAXED_ORDERING", "1"}})
                   .relaxed_ordering);
  for (const auto& own : Variables{{"MORI_TRANSPORT", "auto"},
                                   {"MORI_RDMA_DEVICES", "mlx5_0"},
                                   {"MORI_GPU_QUEUES", "direct"}})
    EXPECT_FALSE(Rdma({own, {"NCCL_IB_DISABLE", "1"}}).avoid_verbs) << own.first;
  EXPECT_EQ(With({{"MORI_TRANSPORT", "LibFabric"}}).value().transport, Transport::kLibfabric);
}

TEST(RdmaSettingsTest, SizesAreReadAsTyped) {
  for (const char* text : {"1572864", "0x180000", "1536k", "1.5M", "1.5 MB", "1.5MiB", "1572864B"})
    EXPECT_EQ(Rdma({{"MORI_RDMA_BYTES_IN_FLIGHT", text}}).bytes_in_flight, 3 << 19) << text;
  for (const char* text : {"0", "-4M", "2G", "nan", "inf", "M", "4T", "lots"})
    EXPECT_TRUE(Refused(With({{"MORI_RDMA_BYTES_IN_FLIGHT", text}}), "from 4K to 1G")) << text;
}

TEST(RdmaSettingsTest, ABadValueOfMorisIsAnErrorThatNamesIt) {
  for (const auto& [name, value] : Variables{{"MORI_RDMA_TC", "256"},
                                             {"MORI_IO_TC", "0x"},
                                             {"MORI_RDMA_SL", "16"},
                                             {"MORI_IB_GID_INDEX", "-2"},
                                             {"MORI_RDMA_PKEY", "0x8000"},
                                             {"MORI_RDMA_PKEY", "0x10000"},
                                             {"MORI_RDMA_ACK_TIMEOUT", "0"},
                                             {"MORI_RDMA_RETRIES", "8"},
                                             {"MORI_IB_PATH_MTU", "1500"},
                                             {"MORI_RDMA_CROSS_NIC", "maybe"},
                                             {"MORI_RDMA_RELAXED_ORDERING", "2"}})
    EXPECT_TRUE(Refused(With({{name, value}}), absl::StrCat(name, " is '", value, "', but")));
}

TEST(RdmaSettingsTest, ABadValueOfNcclsIsOneWarning) {
  CapturedLog log;
  for (const auto& [name, value] : Variables{{"NCCL_IB_TC", "high"},
                                             {"NCCL_IB_SL", "16"},
                                             {"NCCL_IB_GID_INDEX", "256"},
                                             {"NCCL_IB_PKEY", "-2"},
                                             {"NCCL_IB_PKEY_VALUE", "0x8000"},
                                             {"NCCL_IB_TIMEOUT", "0"},
                                             {"NCCL_IB_TIMEOUT", "50"},
                                             {"NCCL_IB_RETRY_CNT", "13"},
                                             {"NCCL_CROSS_NIC", "3"},
                                             {"NCCL_IB_PCI_RELAXED_ORDERING", "true"},
                                             {"NCCL_IB_DISABLE", "yes"}}) {
    for (int again = 0; again < 2; ++again)
      EXPECT_EQ(Rdma({{name, value}}), RdmaSettings{}) << name;
    EXPECT_THAT(log.Take(), ElementsAre(StartsWith(absl::StrCat(name, " is '", value, "', but"))));
  }
}

TEST(NcclListTest, HasPrefixesExactNamesExclusionsAndPorts) {
  const auto allowed = [](const char* list) {
    std::string names;
    for (const auto& [name, port] :
         {std::pair("mlx5_1", 1), {"mlx5_1", 2}, {"mlx5_10", 1}, {"bnxt_re0", 1}}) {
      if (NcclListAllows(list, name, port)) absl::StrAppend(&names, name, ":", port, " ");
    }
    return names;
  };
  for (const char* all : {"", "^", "=", ",", "mlx5, bnxt,", "^=mlx5"})
    EXPECT_EQ(allowed(all), "mlx5_1:1 mlx5_1:2 mlx5_10:1 bnxt_re0:1 ") << all;
  EXPECT_EQ(allowed("mlx5_1"), "mlx5_1:1 mlx5_1:2 mlx5_10:1 ");
  EXPECT_EQ(allowed("=mlx5_1"), "mlx5_1:1 mlx5_1:2 ");
  EXPECT_EQ(allowed("mlx5_1:1"), "mlx5_1:1 mlx5_10:1 ");
  EXPECT_EQ(allowed("=mlx5_1:2:0:1,bnxt_re0::1:0"), "mlx5_1:2 bnxt_re0:1 ");
  EXPECT_EQ(allowed("^mlx5_1"), "bnxt_re0:1 ");
  EXPECT_EQ(allowed("^=mlx5_1:1,bnxt_re0"), "mlx5_1:2 mlx5_10:1 ");
  EXPECT_EQ(allowed("eth"), "");
}

}  // namespace
}  // namespace mori::testing
